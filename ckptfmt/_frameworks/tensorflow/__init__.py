"""What the variables in TensorFlow's checkpoints mean. Nothing imports TensorFlow.

saver.py       a Saver's checkpoint, which has only names
objects.py     a tf.train.Checkpoint or a SavedModel, which has an object graph
graph.py       that graph, and the names of its variables
optimizers.py  an optimizer of TensorFlow 1 or of Keras, once its slots are found
algorithms.py  the table of TensorFlow 1's optimizers
"""

NAME = "tensorflow"
