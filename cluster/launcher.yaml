# A Ray cluster on AWS, for `ray up`. Set the images, the AMI and the instance profile first; see docs/guides/deployment.md.
cluster_name: tabjepa
max_workers: 6
idle_timeout_minutes: 10
# `ray up` copies your token to every node.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR-REGISTRY/tabjepa:cpu
  container_name: tabjepa
  run_options:
    - --ulimit nofile=65536:65536
    - --env AWS_REGION=us-west-2

head_node_type: head
available_node_types:
  head:
    # No CPUs, so that training cannot starve the driver or Ray itself.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &machine-image YOUR-AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256, VolumeType: gp3}
      IamInstanceProfile: &profile
        Name: YOUR-INSTANCE-PROFILE
  gpu:
    # Prior actors avoid GPU nodes only if one is running when they start.
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: YOUR-REGISTRY/tabjepa:cuda
      # Ray adds only NVIDIA's runtime, which shows no GPU without this.
      worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all]
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *machine-image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
  cpu:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *machine-image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

# If omitted, these default to installing another Ray over the image's.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard stays on the head's loopback; `ray dashboard` reaches it over SSH.
head_start_ray_commands:
  - ray stop
  - >-
    /opt/tabjepa/docker/scripts/quiet.sh ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - /opt/tabjepa/docker/scripts/quiet.sh ray start --address="$RAY_HEAD_IP:6379" --disable-usage-stats
