c_sources += files('ports.c', 'rendezvous.c', 'ring.c', 'shm.c', 'socket.c', 'stores.c', 'tcp.c')
