c_sources += files(
  'buffers.c',
  'copier.c',
  'copy.c',
  'device.c',
  'direct.c',
  'driver.c',
  'gpu.c',
  'launch.c',
  'pages.c',
  'self_test.c',
  'share.c',
  'watcher.c',
)
