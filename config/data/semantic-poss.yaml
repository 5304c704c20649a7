# SemanticPOSS (Pan et al. 2020). The root is the folder that holds sequences/.
# CENet validates on sequence 02, as here; other papers use 03.
format: 2
name: semantic-poss
layout: semantic-kitti
score_no_returns: true
split:
  train: [0, 1, 3, 4, 5]
  valid: [2]
arch_defaults:
  post:
    KNN: {params: {knn: 11, search: 11, sigma: 1.0, cutoff: 5.0}}
  dataset:
    sensor:
      name: Pandora
      fov_up: 7
      fov_down: -16
      rows: ring  # from the tag files: the beams are unevenly spaced
      img_prop: {width: 1800, height: 40}
      img_means: [22.26779, 0.51144063, 1.5727469, -0.6350901, 13.875261]
      img_stds: [17.735949, 17.422485, 22.217215, 1.6433295, 14.0925865]
labels: {
  0: unlabeled, 1: unknown, 2: unknown, 3: unknown,
  4: person, 5: people, 6: rider, 7: car, 8: trunk, 9: plants,
  10: traffic-sign, 11: hanging-sign, 12: high-sign, 13: pole, 14: trash-can, 15: building,
  16: cone-or-stone, 17: fence, 18: unknown, 19: unknown, 20: unknown, 21: bike, 22: ground
  }
learning_map: {
  0: 0, 1: 0, 2: 0, 3: 0,
  4: 1, 5: 1, 6: 2, 7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 6, 13: 7, 14: 8, 15: 9,
  16: 10, 17: 11, 18: 0, 19: 0, 20: 0, 21: 12, 22: 13
  }
learning_map_inv: {
  0: 0, 1: 4, 2: 6, 3: 7, 4: 8, 5: 9, 6: 10, 7: 13, 8: 14, 9: 15, 10: 16, 11: 17, 12: 21, 13: 22
  }
learning_ignore: {0: true}
