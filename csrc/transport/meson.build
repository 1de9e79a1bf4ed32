c_sources += files('staging.c', 'table.c')
subdir('stream')
subdir('verbs')
subdir('cuda_ipc')
