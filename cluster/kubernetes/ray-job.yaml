# One sweep, on a cluster that is made for it and deleted afterwards.
# Replace YOUR_IMAGE and YOUR_STORAGE (gs://bucket/runs or s3://bucket/runs).
# The service account `raytrain` must exist and have access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrain-sweep
spec:
  entrypoint: raytrain tune digits name=first storage=YOUR_STORAGE
  backoffLimit: 2 # a retry gets a new cluster, and the same name continues the sweep
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_SIGNAL: SIGTERM
      RAY_JOB_STOP_WAIT_TIME_S: "60"
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # the operator keeps a random token in a Secret named after the cluster
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # it runs the driver, and no training
        disable-usage-stats: "true"
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          serviceAccountName: raytrain
          restartPolicy: Never
          securityContext: {runAsNonRoot: true}
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions: # no kind of spot node
                      - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                      - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                      - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raytrain
            restartPolicy: Never
            securityContext: {runAsNonRoot: true}
            affinity:
              nodeAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  nodeSelectorTerms: # any kind of spot node
                    - matchExpressions:
                        - {key: cloud.google.com/gke-spot, operator: In, values: ["true"]}
                    - matchExpressions:
                        - {key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}
                    - matchExpressions:
                        - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  # Leaves room for the system's pods on a node of 8 CPUs and 32 GB.
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
