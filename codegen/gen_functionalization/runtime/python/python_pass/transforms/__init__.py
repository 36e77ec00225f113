"""The pass beside grad, vmap, custom Functions and decompositions."""
