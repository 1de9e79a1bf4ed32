c_sources += files('beacon.c', 'codec.c', 'error.c', 'json.c', 'log.c', 'process.c', 'settings.c', 'text.c')
