# Usage: Rscript quantiles.R METHOD DATA.bin N_COLUMNS GROUP_ROWS
# The data are float64 by column, the target last. Prints the median seconds, then the first group's estimates.
arguments <- commandArgs(TRUE)
numbers <- readBin(arguments[2], "double", file.size(arguments[2]) / 8)
data <- matrix(numbers, ncol = as.integer(arguments[3]))
groups <- lapply(seq(1, nrow(data), as.integer(arguments[4])), function(first) {
  rows <- first - 1 + seq_len(as.integer(arguments[4]))
  list(x = cbind(1, data[rows, -ncol(data)]), y = data[rows, ncol(data)])
})
fit <- getExportedValue("quantreg", arguments[1])
set.seed(0)
seconds <- c()
while (length(seconds) < 5 && sum(seconds) < 2) {
  start <- Sys.time()
  answers <- suppressWarnings(lapply(groups, function(group) fit(group$x, group$y, tau = 0.5)$coefficients))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
cat(sprintf("%.17g", c(median(seconds), answers[[1]])))
