c_sources += files('call.c', 'engine.c', 'peer.c', 'prepared.c', 'transfer.c')
