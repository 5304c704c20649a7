# SemanticKITTI (Behley et al. 2019). The root is the folder that holds sequences/.
format: 3
name: semantic-kitti
layout: semantic-kitti
score_no_returns: true
split:
  train: [0, 1, 2, 3, 4, 5, 6, 7, 9, 10]
  valid: [8]
  test: [11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21]
arch_defaults:
  dataset:
    sensor:
      name: HDL64
      fov_up: 3
      fov_down: -25
      img_prop: {width: 512, height: 64}
      img_means: [11.71279, -0.1023471, 0.4952, -1.0545, 0.2877]
      img_stds: [10.24, 12.295865, 9.4287, 0.8643, 0.1450]
network_defaults:
  unet: &full {dataset: {sensor: {rows: unfold, img_prop: {width: 2048}}}}  # a pixel for every point
  voxel_unet: *full
classes:
# with 1 outlier, 52 other-structure, 99 other-object, and Robo3D's 23 crosstalk
- {name: unlabeled, ids: [0, 1, 52, 99, 23], color: [0, 0, 0], ignore: true}
# with 252 moving-car
- {name: car, ids: [10, 252], color: [100, 150, 245]}
- {name: bicycle, ids: [11], color: [100, 230, 245]}
- {name: motorcycle, ids: [15], color: [30, 60, 150]}
# with 258 moving-truck
- {name: truck, ids: [18, 258], color: [80, 30, 180]}
# with 13 bus, 16 on-rails, 256 moving-on-rails, 257 moving-bus, 259 moving-other-vehicle
- {name: other-vehicle, ids: [20, 13, 16, 256, 257, 259], color: [0, 0, 255]}
# with 254 moving-person
- {name: person, ids: [30, 254], color: [255, 30, 30]}
# with 253 moving-bicyclist
- {name: bicyclist, ids: [31, 253], color: [255, 40, 200]}
# with 255 moving-motorcyclist
- {name: motorcyclist, ids: [32, 255], color: [150, 30, 90]}
# with 60 lane-marking
- {name: road, ids: [40, 60], color: [255, 0, 255]}
- {name: parking, ids: [44], color: [255, 150, 255]}
- {name: sidewalk, ids: [48], color: [75, 0, 75]}
- {name: other-ground, ids: [49], color: [175, 0, 75]}
- {name: building, ids: [50], color: [255, 200, 0]}
- {name: fence, ids: [51], color: [255, 120, 50]}
- {name: vegetation, ids: [70], color: [0, 175, 0]}
- {name: trunk, ids: [71], color: [135, 60, 0]}
- {name: terrain, ids: [72], color: [150, 240, 80]}
- {name: pole, ids: [80], color: [255, 240, 150]}
- {name: traffic-sign, ids: [81], color: [255, 0, 0]}
content: {  # share of all points
  0: 0.018889854628292943, 1: 0.0002937197336781505, 10: 0.040818519255974316,
  11: 0.00016609538710764618, 13: 2.7879693665067774e-05, 15: 0.00039838616015114444, 16: 0.0,
  18: 0.0020633612104619787, 20: 0.0016218197275284021, 30: 0.00017698551338515307,
  31: 1.1065903904919655e-08, 32: 5.532951952459828e-09, 40: 0.1987493871255525,
  44: 0.014717169549888214, 48: 0.14392298360372, 49: 0.0039048553037472045,
  50: 0.1326861944777486, 51: 0.0723592229456223, 52: 0.002395131480328884,
  60: 4.7084144280367186e-05, 70: 0.26681502148037506, 71: 0.006035012012626033,
  72: 0.07814222006271769, 80: 0.002855498193863172, 81: 0.0006155958086189918,
  99: 0.009923127583046915, 252: 0.001789309418528068, 253: 0.00012709999297008662,
  254: 0.00016059776092534436, 255: 3.745553104802113e-05, 256: 0.0,
  257: 0.00011351574470342043, 258: 0.00010157861367183268, 259: 4.3840131989471124e-05
  }
