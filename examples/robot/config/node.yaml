/**:
  ros__parameters:
    threads: 1      # of onnxruntime
    max_delay: 0.3  # the seconds from a cloud's stamp to its answer, beyond which diagnostics warn
