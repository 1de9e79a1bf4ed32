c_sources += files('device.c')
