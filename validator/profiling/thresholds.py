"""Every threshold that decides a finding, with its rationale. A test covers each one from both sides.

A cell's total is the sum of expm1 of its values. Its log ratio is the natural log of that total over the target sum.
"""

# Exact evidence of a scale

# float32 rounding changes a total by up to 2e-6 after an inverse transform. Model noise changes it 1000 times more.
EXACT_TOTAL_TOLERANCE = 2e-5
# The accepted relative error of a total. Values stored as float16 or with two decimals stay within it.
TARGET_SUM_TOLERANCE = 0.01
# Fewer integers, integer multiples or outlier cells can occur by chance.
MIN_SIGNIFICANT_COUNT = 8
# Two cells can have the same total by chance.
MIN_AGREEING_CELLS = 3
# This fraction of a measured cell's small values are integer multiples of its minimum. A cell may have no count of 1.
MIN_INTEGER_MULTIPLE_FRACTION = 0.95
# In measured cells, 45–90% of the non-zero values are counts of 1, and are therefore equal.
MIN_SINGLE_COUNT_FRACTION = 0.25
# A group of cells this many robust standard deviations from the others is not the tail of their distribution.
OUTLIER_ROBUST_Z_SCORE = 6

# Approximate evidence of a scale

# With 5% noise and the correct inverse transform, totals vary by up to 12%. Groups closer than this are one group.
NOISY_TOTAL_TOLERANCE = 0.15
# The totals of averaged real cells vary by 5% or more. Those of cells normalized to one sum, with 3% noise, vary less.
MAX_COMMON_TOTAL_SPREAD = 0.04
# With noise, the correct inverse transform divides the spread of the totals by 1.9 to 10, and usually by more than
# this. A wrong one divides that of shifted logs by 0.1 to 2.8, and usually by less.
MIN_TOTAL_SPREAD_REDUCTION = 2.5
# The totals of averaged logs have 0.6 or more of the standard deviation of a sum of independent genes.
MAX_CONSTRAINED_TOTAL_STD_RATIO = 0.6
# For a cell's values, sum(x) * sum(x^3) / sum(x^2)^2 is 1.0–1.1 for measured logs, and 1.3–5.4 for linear values.
# Smoothed logs reach that range too, so a higher ratio is no evidence of linear values.
MAX_LOG_MOMENT_RATIO = 1.15
# Counts with 3% noise are within this distance of an integer.
NEAR_INTEGER_TOLERANCE = 0.2
# For counts, this fraction of the values around 1 and 2 are within that distance. A uniform distribution gives 36%.
MIN_NEAR_INTEGER_FRACTION = 0.8
# Real genes have standard deviations of 0.3 to 2.5. Scaled genes stay within about 3% of 1 in a subset of the cells.
UNIT_STD_TOLERANCE = 0.05
# The negative and the positive sums of z-scores are equal. Clipping high values or subsetting cells unbalances them.
MIN_CENTERED_SUM_RATIO = 0.5

# Totals out of range, with no identified cause

# Valid predictions had median totals of 0.76 to 1.66 times the target sum.
MAX_TOTAL_FOLD_CHANGE = 2.0
# Dispersion is log(arithmetic mean / geometric mean) of a cell's non-zero linear values. It is 0.04–0.57 in measured
# cells, and 0.65–3.8 in averaged cells and in decoder output.
MIN_AVERAGED_DISPERSION = 0.6
# Low-depth measured cells are at most 30% non-zero. Means of 15 of them, sampled across cell types, are denser.
MIN_AVERAGED_DENSITY = 0.32
# Means of cells with 20 counts each, the lowest depth tested, retain 2.6% of the target sum.
MIN_AVERAGED_TOTAL_RATIO = 0.02
# A size factor predicts the difference of similar cells with this relative error or less. Averaged logs have more.
MAX_SIZE_FACTOR_ERROR_RATIO = 0.2
# Measured cells are not this dense, and the output of a softmax is.
MIN_EXPECTED_COUNT_DENSITY = 0.9
# A smaller fraction of outlier cells is the tail of a model's error distribution.
MIN_OUTLIER_GROUP_FRACTION = 0.05

# Extreme values

# A value is extreme if its expm1 exceeds this multiple of the target sum.
EXTREME_VALUE_TOTAL_RATIO = 10
# The maximum in 370 real predictions was 679. A larger sum of extreme values indicates divergence.
MIN_DIVERGENCE_EXCESS_SUM = 1000
# Extreme values lower the score once they shift the gene means by this much in total.
MIN_DIVERGENCE_MEAN_SHIFT = 1.0

# Populations

# A population is collapsed if this fraction of its cells are duplicates of at most MAX_COLLAPSED_PROFILES profiles.
COLLAPSED_CELL_FRACTION = 0.8
# Real stages have 20 to 30 cell types, and one mean profile per type is a collapse.
MAX_COLLAPSED_PROFILES = 40
# Resampling a small stage duplicates its cells too, so each profile must have this many copies on average.
MIN_COLLAPSED_COPIES = 5
# Cells that differ by this fraction of their norm differ only by rounding error.
DUPLICATE_CELL_TOLERANCE = 2e-4
# A population has low variance if its variance is below this fraction of its mean square. Real cells have 14% or more.
LOW_VARIANCE_RATIO = 0.02
# A denoiser's output for high-depth cells has less, so the mean gene variance must also be below this.
LOW_GENE_VARIANCE = 0.01
# Resampling can make a few empty cells adjacent. A run of this length indicates an interrupted write.
MIN_EMPTY_RUN_LENGTH = 8
# A real panel can end with a few unexpressed genes. This fraction of it indicates erased data.
MIN_TRAILING_ZERO_GENE_FRACTION = 0.05

# Raw counts, coordinates and negative values

# X correlates with its raw counts at 0.5 or more after a model's changes, and with unrelated cells at about 0.
MIN_RAW_CORRELATION = 0.1
# The thinnest real tissue, a single section, has a thickness of 1% of its length.
MIN_EXTENT_RATIO = 1e-4
# A decoder produces small negative values. Lower values indicate another scale, which clipping would hide.
MIN_CLIPPABLE_VALUE = -0.5

# Imputed values

# A per-gene offset puts up to a tenth of the expression in constant genes. Imputing a third of the genes puts a third.
MAX_CONSTANT_EXPRESSION_FRACTION = 0.2
# Homoscedastic noise, clipped at zero, has standard deviations with a ratio of up to 1.7. Measured genes exceed this,
MAX_UNIFORM_NOISE_STD_RATIO = 2.2
# or are as noisy as low-depth counts, whose standard deviations are about 2.
MAX_UNIFORM_NOISE_STD = 1.2
# A statistic is significant if it is this many standard errors from its expectation under the null hypothesis.
SIGNIFICANCE_Z_SCORE = 6

# Comparison with a released stage. The longest interval tested is from the worm's progenitors to its mature neurons.

# Permuted columns give gene means that correlate at 0.1 or less. So can development, on a panel of markers,
MIN_GENE_MEAN_CORRELATION = 0.3
# but sound files retain 12% or more of the stage's gene correlations, and permuted columns 7% or less.
MIN_CORRELATION_RETENTION = 0.1
# A permutation of fewer columns is undetectable.
MIN_PERMUTED_COLUMNS = 10
# The best of many column ranges fits a shift by chance, by up to four standard errors.
PERMUTATION_Z_SCORE = 5
# With half of the columns shuffled, a quarter of the highest genes become low. Valid files reach 13%,
MIN_SWAPPED_GENE_FRACTION = 0.17
# unless nearly all cell types have changed, in which case at most a third of the genes keep their rank.
MIN_STABLE_RANK_FRACTION = 0.4
# True stages invert the correlations of a smaller fraction of their genes, and of up to 13% at the highest drift.
MAX_INVERTED_GENE_FRACTION = 0.03
# A knockout silences one or two genes.
MIN_AFFECTED_GENES = 4
# In a true stage, the genes with an extreme change exceed those with an intermediate one by less than this fraction.
MAX_AFFECTED_GENE_FRACTION = 0.03
# Development silences rare genes more often: up to 9% in excess of those that it reduces.
MAX_SILENCED_RARE_FRACTION = 0.3
# Fold changes with a standard deviation of 0.9 move more genes by half of this than by all of it.
MAX_GENE_LEVEL_CHANGE = 1.2
# Above this retention of the stage's gene correlations, the two have mostly the same cell types.
MIN_CONSERVED_RETENTION = 0.7
# In a true stage, fewer genes lose all their correlations than lose half. A mistake has at least this excess.
MAX_DETACHED_GENE_FRACTION = 0.05
# The squared correlation between two sets of genes of the same cells is 9% or more of that within them.
MIN_BETWEEN_PART_RATIO = 0.065
# Valid files retain 14% or more of the stage's squared gene correlations, and shuffled genes less than 1%.
MIN_COEXPRESSION_RATIO = 0.05
# A cluster is depleted if its fraction of the cells has decreased by this factor.
CLUSTER_DEPLETION_FACTOR = 5
# A single cell type depletes clusters with at least this fraction of the stage's cells. So can a true later stage,
MAX_DEPLETED_CELL_FRACTION = 0.6
# but its new types give it at least the stage's heterogeneity. A single type usually has less than this fraction of it,
# as has an earlier stage, so this decides only a note.
MIN_HETEROGENEITY_RATIO = 0.5
# Measured cells retain 63% or more of the within-cluster variance. Cell type means with noise retain 40% or less.
MIN_WITHIN_CLUSTER_VARIANCE_RATIO = 0.5
# A stage with fewer zeros is dense, and a prediction of it needs none.
MIN_SPARSE_ZERO_FRACTION = 0.05
# A later stage retains over 80% of the stage's zero fraction. A per-gene offset retains about half.
MIN_ZERO_FRACTION_RATIO = 0.6
# The mean squared z-score of the differences in gene means is about 1 for the same stage, and otherwise 4 or more.
MAX_UNCHANGED_MEAN_SQUARED_Z_SCORE = 1.5
# A prediction is a copy of the stage if this fraction of its cells are released cells.
MAX_COPIED_CELL_FRACTION = 0.5
# Cells with permuted columns have under this fraction of the 2nd percentile of the stage's similarity to its clusters.
MIN_CELL_SIMILARITY_RATIO = 0.5
# A per-cell statistic is outlying if it is beyond the stage's 2nd or 98th percentile by this factor.
CELL_OUTLIER_FACTOR = 1.7
# True stages have up to 3% of outlying cells, and their resamples up to 5%.
MAX_OUTLYING_CELL_FRACTION = 0.06
# The depths of a true stage or a calibrated model can have a longer tail, with up to 5% of the cells. The shallowest
# cells also have nearly equal values.
MAX_DEPTH_TAIL_FRACTION = 0.08
# Rows that are sorted by type lack up to 20% of the genes, beyond those that they reduce. Masked rows lack 30% or more.
MAX_SILENT_RANGE_FRACTION = 0.25
# In any order, a fifth of the rows has 22% or more of the typical gene covariance. Draws from one profile have 3%.
MIN_RANGE_COVARIANCE_RATIO = 0.12
# Fields of view and batches give nearby rows a residual correlation of up to 0.04, and shared noise 0.08 or more.
MAX_SERIAL_CORRELATION = 0.06
# In cells that detect fewer genes, one marker gene decides the statistics of the values.
MIN_INFORMATIVE_GENE_COUNT = 20
# Copies with noise are within this fraction of the squared distance between measured nearest neighbors.
NEAR_DUPLICATE_DISTANCE_RATIO = 0.2
# Resampling a stage with equal weights retains 63% of its cells.
MIN_DISTINCT_CELL_FRACTION = 0.45
# Matching the cells of a stage to those of a later one retains 26% or more, and degenerate weights about 17%.
MIN_WEIGHTED_DISTINCT_FRACTION = 0.22
# Resampling from a larger pool costs almost no points.
MIN_POOL_SIZE = 300
# True stages detect 0.66 to 1.75 times as many genes in a cell. A quarter of the counts gives 0.46 or less.
MAX_DETECTED_GENE_FOLD_CHANGE = 2.0
# The log of the 98th percentile of the detected genes over their median is 35% or more of the stage's.
MIN_DEPTH_TAIL_RATIO = 0.25
# Sound files raise P(count = 0) - P(count = 1) of their top genes by up to 0.11, and a mask of a fifth by 0.12 or more.
MAX_ZERO_EXCESS = 0.125
# True stages raise the first decile of the gene means by up to 0.38 of the overall mean.
MAX_BACKGROUND_RISE = 0.6
# Scaling each gene gives its non-zero values and its detection rate a correlation of -0.93 or less.
MIN_LEVEL_CORRELATION = -0.88
# The highest gene of a true stage or a sound model holds up to 15% of a typical cell's library size.
MAX_TOP_GENE_FRACTION = 0.3
# If no zero remains, gene means that rise by a smaller factor come from a model's small floor.
MAX_OFFSET_RATIO = 1.2
# The non-zero values of a cell have a skewness of 0.5 or more, of -0.1 after large fold changes, and of -1.2 as ranks.
MIN_VALUE_SKEW = -0.6
# A fold change that a set of genes share makes a smaller fraction of the cells look distorted.
MAX_DISTORTED_CELL_FRACTION = 0.1
# Values with one decimal have about 40 levels, and integers fewer than 10.
MIN_VALUE_LEVELS = 16
# At most 0.5% of a measured sample's non-zero values equal its maximum.
MAX_SATURATED_FRACTION = 0.015
# At most 0.14% of them are within 0.1 of it, and 1.5% or more if the highest tenth is removed.
MAX_NEAR_MAXIMUM_FRACTION = 0.009
# No measured gene repeats its maximum. Clipping at one standard deviation ties 19% or more of its non-zero values.
MAX_GENE_SATURATION = 0.08
# Genes explain 37% or more as much of the variance of a cell's non-zero values as in the stage, and 15% or less if the
# values of each cell are permuted.
MIN_GENE_EFFECT_RATIO = 0.25
# No value of a true stage is far more frequent than the others. A mask token or a default fills this fraction or more.
MAX_MODAL_FRACTION = 0.03
# Apart from depth, the non-zero values of a gene vary up to 1.8 times as much as the stage's in overdispersed counts,
MAX_RESIDUAL_SPREAD_RATIO = 1.35
# but the typical gene of a sound file with such a spread has no values far below one count.
MAX_SUBCOUNT_FRACTION = 0.08
# They vary at least 0.75 times as much at a low drift, and 0.63 times at a high one, which lowers the limit.
MIN_RESIDUAL_SPREAD_RATIO = 0.65
# Normalized counts have exactly the target sum. A fold change of some genes, without normalizing, moves it by less,
MAX_COUNT_TOTAL_FOLD_CHANGE = 1.5
# except in the cell type that they mark, which has a smaller fraction of the cells.
MAX_OFF_TARGET_CELL_FRACTION = 0.25
# The highest gene of a measured cell has less of its library size. In a pancreas, 94% of the cells have under 55%.
MAX_CELL_GENE_FRACTION = 0.9
# The detection rates of the genes of sound files vary at least 0.42 times as much as the stage's.
MIN_RATE_SPREAD_RATIO = 0.3
# Poisson sampling gives a gene a count of 1 in at most 37% of the cells, and rounding in up to all of them.
MAX_SINGLE_COUNT_RATE = 0.5
# Whether a small value is positive depends on its gene and cell: they explain 2.8% or more of that variance in a smooth
# model, and 0.6% or less in clipped noise.
MIN_SMALL_VALUE_STRUCTURE = 0.015
# Clipped Gaussian noise with a standard deviation of 1/3 has positive values of about this mean.
MAX_NOISE_LEVEL = 0.27
# A tissue may grow by a factor of 3 between stages. Other units usually differ by a factor of 10 or 1000.
MAX_GROWTH_FACTOR = 4
# A tissue may be half the size of a later stage, and less if its expression differs too. A field of view is smaller.
MAX_SHRINKAGE_FACTOR = 2.2
# An axis shorter than this fraction of the longest one is the thickness of a single section.
THIN_AXIS_RATIO = 0.05
# An aspect ratio changes by a factor of up to 2.6 in three days of simulated growth. A crop has two more indicators:
MAX_ASPECT_CHANGE = 3
# a cut face, with this multiple of the highest cell density at any face of the stage,
CUT_FACE_DENSITY_RATIO = 2
# and an axis shorter than this fraction of the stage's.
SHORTENED_AXIS_RATIO = 0.9
# Real embryos of the same age show one indicator, and a change by a factor of up to 1.55. Drift adds to the limit.
MAX_ASPECT_CHANGE_ONE_INDICATOR = 1.75
# They show both with up to 1.36, because the edge of an imaged region is a cut face too.
MAX_ASPECT_CHANGE_TWO_INDICATORS = 1.45
# The sparsest end of a real tissue or of a rectangular crop has up to 10% of the cells. After a tanh, it has 15%.
MAX_EDGE_FRACTION = 0.115
# True stages retain 56% or more of the spatial autocorrelation, and 25% if half of the positions are shuffled.
MIN_SPATIAL_AUTOCORRELATION_RATIO = 0.42
# Three axes of a real tissue have scales this close to equal with a probability of about 0.1%.
MAX_STANDARDIZED_AXIS_INEQUALITY = 0.01
# A unitless statistic of shape changes by a factor of up to 1.9 between true stages.
MAX_SHAPE_STATISTIC_CHANGE = 2.2
# True stages and their resamples put under 2% more of their cells at one position, or at the end of an axis.
MAX_TIED_POSITION_FRACTION = 0.04
# The widest gap in a sample of 60 cells of one tissue is up to 0.62 of its radius.
MAX_GAP_WIDTH = 0.72
# Up to 6% of the cells of a valid prediction are as close to a target cell as a copy is.
MAX_TARGET_CELL_FRACTION = 0.2
