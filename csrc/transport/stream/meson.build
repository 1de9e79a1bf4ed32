c_sources += files(
  'libssl.c',
  'ports.c',
  'rendezvous.c',
  'ring.c',
  'shm.c',
  'socket.c',
  'stores.c',
  'tcp.c',
  'tls.c',
)
