c_sources += files('call.c', 'engine.c', 'peer.c', 'transfer.c')
