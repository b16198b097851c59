"""Small building blocks that every package uses: image conversion, Hamming distances, threads."""
