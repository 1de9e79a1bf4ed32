c_sources += files('channel.c', 'descriptors.c', 'handshake.c', 'secret.c', 'wire.c')
