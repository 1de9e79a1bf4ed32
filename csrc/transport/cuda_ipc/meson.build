c_sources += files(
  'connection.c',
  'exports.c',
  'imports.c',
  'note.c',
  'peer.c',
  'receive.c',
  'send.c',
  'send_gpu.c',
  'transport.c',
)
