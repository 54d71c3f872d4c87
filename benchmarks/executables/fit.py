"""`fit.py name data.npz` runs one of scikit-learn's estimators, and prints its seconds. It knows nothing of motune."""

import sys
import time

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors

FITS = {
    "Neighbours": lambda x, y: NearestNeighbors(n_neighbors=10).fit(x).kneighbors()[0],
    "KMeans": lambda x, y: KMeans(100, n_init=1, random_state=0).fit(x).cluster_centers_,
    "NMF": lambda x, y: NMF(50, solver="mu", init="nndsvda", max_iter=50, tol=0, random_state=0).fit(x).components_,
    "PCA": lambda x, y: PCA(100, svd_solver="randomized", random_state=0).fit(x).components_,
    "Ridge": lambda x, y: Ridge().fit(x, y).coef_,
}

data = dict(np.load(sys.argv[2]))
start = time.perf_counter()
result = FITS[sys.argv[1]](**data)
print(time.perf_counter() - start)
np.save("result0.npy", result)
