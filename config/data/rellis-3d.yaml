# RELLIS-3D (Jiang et al. 2021), Ouster OS1-64. The root holds 00000/ to 00004/ and the lists.
format: 2
name: rellis-3d
layout: rellis
score_no_returns: true
split:
  train: [pt_train.lst]
  valid: [pt_val.lst]
  test: [pt_test.lst]
arch_defaults:
  post:
    KNN: {params: {knn: 5, search: 5, sigma: 1.0, cutoff: 1.0}}
  dataset:
    sensor:
      name: OS1-64
      fov_up: 22.5
      fov_down: -22.5
      img_prop: {width: 2048, height: 64}
      img_means: [4.8465, -0.1879, 0.1937, -0.2466, 0.002607]
      img_stds: [6.0538, 5.6105, 5.2730, 0.8491, 0.002847]
network_defaults:
  unet: {dataset: {sensor: {fov_up: 17.3, fov_down: -16.7}}}  # the beams span 17.0 to -16.4
labels: {
  0: void, 1: dirt, 3: grass, 4: tree, 5: pole, 6: water, 7: sky, 8: vehicle, 9: object,
  10: asphalt, 12: building, 15: log, 17: person, 18: fence, 19: bush, 23: concrete,
  27: barrier, 31: puddle, 33: mud, 34: rubble
  }
learning_map: {
  0: 0, 1: 0, 3: 1, 4: 2, 5: 3, 6: 4, 7: 0, 8: 5, 9: 0, 10: 0, 12: 0, 15: 6, 17: 7, 18: 8,
  19: 9, 23: 10, 27: 11, 31: 12, 33: 13, 34: 14
  }
learning_map_inv: {
  0: 0, 1: 3, 2: 4, 3: 5, 4: 6, 5: 8, 6: 15, 7: 17, 8: 18, 9: 19, 10: 23, 11: 27, 12: 31,
  13: 33, 14: 34
  }
learning_ignore: {0: true}
