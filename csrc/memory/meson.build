c_sources += files('host.c', 'memory.c', 'pieces.c')
subdir('cuda')
subdir('file')
