# SemanticPOSS (Pan et al. 2020). The root is the folder that holds sequences/.
# CENet validates on sequence 02, as here; other papers use 03.
format: 3
name: semantic-poss
layout: semantic-kitti
score_no_returns: true
split:
  train: [0, 1, 3, 4, 5]
  valid: [2]
arch_defaults:
  post:
    knn: {neighbours: 11, window: 11, sigma: 1.0, cutoff: 5.0}
  dataset:
    sensor:
      name: Pandora
      fov_up: 7
      fov_down: -16
      rows: ring  # from the tag files: the beams are unevenly spaced
      img_prop: {width: 1800, height: 40}
      img_means: [22.26779, 0.51144063, 1.5727469, -0.6350901, 13.875261]
      img_stds: [17.735949, 17.422485, 22.217215, 1.6433295, 14.0925865]
classes:
# with 1 unknown, 2 unknown, 3 unknown, 18 unknown, 19 unknown, 20 unknown
- {name: unlabeled, ids: [0, 1, 2, 3, 18, 19, 20], ignore: true}
# with 5 people
- {name: person, ids: [4, 5]}
- {name: rider, ids: [6]}
- {name: car, ids: [7]}
- {name: trunk, ids: [8]}
- {name: plants, ids: [9]}
# with 11 hanging-sign, 12 high-sign
- {name: traffic-sign, ids: [10, 11, 12]}
- {name: pole, ids: [13]}
- {name: trash-can, ids: [14]}
- {name: building, ids: [15]}
- {name: cone-or-stone, ids: [16]}
- {name: fence, ids: [17]}
- {name: bike, ids: [21]}
- {name: ground, ids: [22]}
