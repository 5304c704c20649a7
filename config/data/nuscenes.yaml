# nuScenes-lidarseg (Caesar et al. 2020, Fong et al. 2021). The root holds samples/ and lidarseg/.
# A split lists scenes by number, or a table folder for all of its scenes that no split names.
# For the mini release: --set split.train=v1.0-mini split.valid=103,916
format: 3
name: nuscenes
layout: nuscenes
score_no_returns: true
scoring: seen
split:
  train: [v1.0-trainval]
  valid: [
    3, 12, 13, 14, 15, 16, 17, 18, 35, 36, 38, 39, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102,
    103, 104, 105, 106, 107, 108, 109, 110, 221, 268, 269, 270, 271, 272, 273, 274, 275, 276, 277,
    278, 329, 330, 331, 332, 344, 345, 346, 519, 520, 521, 522, 523, 524, 552, 553, 554, 555, 556,
    557, 558, 559, 560, 561, 562, 563, 564, 565, 625, 626, 627, 629, 630, 632, 633, 634, 635, 636,
    637, 638, 770, 771, 775, 777, 778, 780, 781, 782, 783, 784, 794, 795, 796, 797, 798, 799, 800,
    802, 904, 905, 906, 907, 908, 909, 910, 911, 912, 913, 914, 915, 916, 917, 919, 920, 921, 922,
    923, 924, 925, 926, 927, 928, 929, 930, 931, 962, 963, 966, 967, 968, 969, 971, 972, 1059,
    1060, 1061, 1062, 1063, 1064, 1065, 1066, 1067, 1068, 1069, 1070, 1071, 1072, 1073]
  test: [v1.0-test]
arch_defaults:
  dataset:
    sensor:
      name: HDL32
      fov_up: 10
      fov_down: -30
      min_range: 1.0  # nearer returns are the vehicle itself
      img_prop: {width: 1024, height: 32}
      # Rounded from one real scan. `rangeseg stats` gives those of the whole training split.
      img_means: [14.8, 1.3, -1.2, -0.6, 18.7]
      img_stds: [14.5, 13.7, 15.2, 2.3, 20.2]
network_defaults:
  unet: &full  # a row for each beam, and a column for each of the 1,084 firings
    dataset:
      sensor:
        rows: ring
        rings: [31, 30, 29, 28, 27, 26, 25, 24, 23, 22, 21, 20, 19, 18, 17, 16,
          15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
        fov_up: 11.33
        fov_down: -31.33
        img_prop: {width: 1088}
  voxel_unet: *full
classes:  # the aliases are SemanticKITTI's names
- {name: ignored, ids: [0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31], ignore: true}
- {name: barrier, ids: [9]}
- {name: bicycle, ids: [14]}
- {name: bus, ids: [15, 16]}
- {name: car, ids: [17]}
- {name: construction_vehicle, ids: [18]}
- {name: motorcycle, ids: [21]}
- {name: pedestrian, ids: [2, 3, 4, 6], aliases: [person]}
- {name: traffic_cone, ids: [12]}
- {name: trailer, ids: [22]}
- {name: truck, ids: [23]}
- {name: driveable_surface, ids: [24], aliases: [road, parking]}
- {name: other_flat, ids: [25], aliases: [other-ground]}
- {name: sidewalk, ids: [26]}
- {name: terrain, ids: [27]}
- {name: manmade, ids: [28], aliases: [building, fence, pole, traffic-sign]}
- {name: vegetation, ids: [30], aliases: [trunk]}
