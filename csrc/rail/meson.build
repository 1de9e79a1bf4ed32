c_sources += files(
  'buffered.c',
  'deferred.c',
  'file.c',
  'gpu.c',
  'gpu_receive.c',
  'gpu_send.c',
  'handshake.c',
  'payload.c',
  'probe.c',
  'rail.c',
  'receive.c',
  'send.c',
)
