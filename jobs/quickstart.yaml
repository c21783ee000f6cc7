# A first verdict, within 12 minutes on two CPU cores.
extends: small
name: quickstart
seeds: [0, 1, 2]
stop: {max_steps: 500}

formerly: {seeds: [0], stop.max_steps: 1000}  # applies to study directories created by the first release
