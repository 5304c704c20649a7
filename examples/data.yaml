# A data file: where the scans are, and which classes they have. This one fits the demo's scans.
format: 3                 # of this file's keys
name: my-streets          # shown beside every score
layout: semantic-kitti    # sequences/NN/velodyne and labels; `folder` takes plain folders
root: scans               # relative to this file; --root replaces it
split:                    # here sequences. Keep neighbouring frames in one split
  train: [0]
  valid: [1]
classes:
- {name: unlabeled, ids: [0], ignore: true}         # neither learnt, nor scored, nor predicted
- {name: car, ids: [10], color: [100, 150, 245]}    # red, green, blue; or "#6496f5"
- {name: person, ids: [30]}
- {name: structure, ids: [50, 80]}                  # merged; a prediction gives the first id
- {name: ground, ids: [40]}
- {name: tree, ids: [70]}
