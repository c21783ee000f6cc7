# One study on a Ray cluster that KubeRay (1.6 or later) creates for it and deletes afterwards.
# Set the images, the bucket and the secret first; see docs/guides/deployment.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tabjepa-paper
spec:
  entrypoint: tabjepa run /opt/tabjepa/jobs/paper.yaml --out s3://YOUR-BUCKET/paper --set cluster.wait_for_nodes=600
  # A retry runs the same command on a new cluster, and so resumes.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # time to read its logs
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &cpu-image YOUR-REGISTRY/tabjepa:cpu
              # The image disables Ray's and MLflow's telemetry. The secret has the bucket's keys and MLflow's URI.
              envFrom: &environment
                - secretRef: {name: tabjepa}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      # A pod for each worker of each run that should train at the same time: here the paper's two arms.
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          disable-usage-stats: "true"
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR-REGISTRY/tabjepa:cuda
                envFrom: *environment
                securityContext: *container-security
                resources:
                  requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
      # Prior actors choose nodes without a GPU by themselves.
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          disable-usage-stats: "true"
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: *cpu-image
                envFrom: *environment
                securityContext: *container-security
                resources:
                  requests: {cpu: "16", memory: 32Gi}
                  limits: {cpu: "16", memory: 32Gi}
