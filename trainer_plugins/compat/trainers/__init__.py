"""The private names of PaddleNLP's and paddleformers' trainers, and the differences between them."""
