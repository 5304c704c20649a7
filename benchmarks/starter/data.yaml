# The classes of `starter`, with SemanticKITTI's ids. A model that starts from it matches them by
# their names and aliases.
format: 3
name: starter
scoring: present
split: {}
classes:
- {name: unlabeled, ids: [0, 52], color: [0, 0, 0], ignore: true}
- {name: outlier, ids: [1], color: [128, 128, 128], aliases: [noise]}
- {name: car, ids: [10, 252], color: [100, 150, 245], aliases: [vehicle]}
- {name: bicycle, ids: [11, 15], color: [100, 230, 245], aliases: [motorcycle, bike]}
- {name: truck, ids: [18, 13, 16, 20, 256, 257, 258, 259], color: [80, 30, 180],
  aliases: [bus, trailer, construction_vehicle, other-vehicle]}
- {name: person, ids: [30, 254], color: [255, 30, 30], aliases: [pedestrian, people]}
- {name: bicyclist, ids: [31, 32, 253, 255], color: [255, 40, 200], aliases: [motorcyclist, rider]}
- {name: road, ids: [40, 44, 60], color: [255, 0, 255],
  aliases: [driveable_surface, parking, ground, asphalt]}
- {name: sidewalk, ids: [48, 49], color: [75, 0, 75], aliases: [other-ground, other_flat]}
- {name: building, ids: [50], color: [255, 200, 0], aliases: [manmade, wall]}
- {name: fence, ids: [51], color: [255, 120, 50], aliases: [barrier]}
- {name: vegetation, ids: [70], color: [0, 175, 0], aliases: [tree, bush, plants]}
- {name: trunk, ids: [71], color: [135, 60, 0]}
- {name: terrain, ids: [72], color: [150, 240, 80], aliases: [grass]}
- {name: pole, ids: [80], color: [255, 240, 150]}
- {name: traffic-sign, ids: [81], color: [255, 0, 0], aliases: [sign]}
- {name: other-object, ids: [99], color: [50, 255, 255], aliases: [traffic_cone, object]}
# Roughly each class's share of the simulated points.
content: {1: 0.01, 10: 0.06, 11: 0.001, 18: 0.02, 30: 0.005, 31: 0.001, 40: 0.26, 48: 0.1,
  50: 0.18, 51: 0.04, 70: 0.17, 71: 0.01, 72: 0.12, 80: 0.005, 81: 0.002, 99: 0.01}
