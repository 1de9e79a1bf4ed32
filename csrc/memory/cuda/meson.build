c_sources += files('copier.c', 'device.c', 'driver.c', 'gpu.c', 'share.c', 'watcher.c')
