c_sources += files('ring.c', 'shm.c', 'socket.c', 'stores.c', 'tcp.c')
