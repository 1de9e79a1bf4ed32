subdir('stream')
subdir('verbs')
subdir('cuda_ipc')
