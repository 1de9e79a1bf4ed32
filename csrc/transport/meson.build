c_sources += files('table.c')
subdir('stream')
subdir('verbs')
subdir('cuda_ipc')
