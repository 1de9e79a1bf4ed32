c_sources += files('ring.c', 'shm.c', 'socket.c', 'tcp.c')
