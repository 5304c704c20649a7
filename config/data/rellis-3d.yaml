# RELLIS-3D (Jiang et al. 2021), Ouster OS1-64. The root holds 00000/ to 00004/ and the lists.
format: 3
name: rellis-3d
layout: rellis
score_no_returns: true
split:
  train: [pt_train.lst]
  valid: [pt_val.lst]
  test: [pt_test.lst]
arch_defaults:
  post:
    knn: {neighbours: 5, window: 5, sigma: 1.0, cutoff: 1.0}
  dataset:
    sensor:
      name: OS1-64
      fov_up: 22.5
      fov_down: -22.5
      img_prop: {width: 2048, height: 64}
      img_means: [4.8465, -0.1879, 0.1937, -0.2466, 0.002607]
      img_stds: [6.0538, 5.6105, 5.2730, 0.8491, 0.002847]
network_defaults:
  unet: &full {dataset: {sensor: {fov_up: 17.3, fov_down: -16.7}}}  # the beams span 17.0 to -16.4
  voxel_unet: *full
classes:
# with 1 dirt, 7 sky, 9 object, 10 asphalt, 12 building
- {name: void, ids: [0, 1, 7, 9, 10, 12], ignore: true}
- {name: grass, ids: [3]}
- {name: tree, ids: [4]}
- {name: pole, ids: [5]}
- {name: water, ids: [6]}
- {name: vehicle, ids: [8]}
- {name: log, ids: [15]}
- {name: person, ids: [17]}
- {name: fence, ids: [18]}
- {name: bush, ids: [19]}
- {name: concrete, ids: [23]}
- {name: barrier, ids: [27]}
- {name: puddle, ids: [31]}
- {name: mud, ids: [33]}
- {name: rubble, ids: [34]}
