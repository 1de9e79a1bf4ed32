c_sources += files('rendezvous.c', 'ring.c', 'shm.c', 'socket.c', 'stores.c', 'tcp.c')
