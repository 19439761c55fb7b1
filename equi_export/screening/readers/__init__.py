"""Frames from files as people save them. ASE, gemmi and RDKit parse; these modules mend or refuse misreadings."""
