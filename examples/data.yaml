# A data file: where the scans are, and which classes they have. This one fits the demo's scans.
format: 2                 # of this file's keys
name: my-streets          # shown beside every score
layout: semantic-kitti    # sequences/NN/velodyne and labels; `folder` takes plain folders
root: scans               # relative to this file; --root replaces it
split:                    # here sequences. Keep neighbouring frames in one split
  train: [0]
  valid: [1]

# The ids in the label files, and their names.
labels: {0: unlabeled, 10: car, 30: person, 40: ground, 50: building, 70: tree, 80: pole}

# The class that the network learns for each id. Buildings and poles are merged into class 3.
learning_map: {0: 0, 10: 1, 30: 2, 50: 3, 80: 3, 40: 4, 70: 5}

# The id that a prediction gives for each class, and a better name for the merged one.
learning_map_inv: {0: 0, 1: 10, 2: 30, 3: 50, 4: 40, 5: 70}
class_names: {3: structure}

# Class 0 is neither learnt, nor scored, nor predicted. To ignore an id, map it to this class.
learning_ignore: {0: true}
