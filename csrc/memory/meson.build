c_sources += files('host.c', 'memory.c')
subdir('cuda')
