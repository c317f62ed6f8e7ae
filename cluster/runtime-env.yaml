# ray job submit --runtime-env cluster/runtime-env.yaml --working-dir . -- raytrain ...
env_vars:
  # `ray job stop` sends this signal and kills the job after this many seconds. Ray's own 3 s are
  # too few to save a checkpoint.
  RAY_JOB_STOP_SIGNAL: SIGTERM
  RAY_JOB_STOP_WAIT_TIME_S: "60"
