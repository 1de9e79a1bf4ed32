c_sources += files(
  'exports.c',
  'imports.c',
  'note.c',
  'peer.c',
  'pipe.c',
  'receive.c',
  'send.c',
  'send_gpu.c',
  'transport.c',
)
