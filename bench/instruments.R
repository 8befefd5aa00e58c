# Usage: Rscript instruments.R DATA.bin NAMES FORMULA CLUSTERS
# The data are float64 by column, the last two being labels. Prints the least seconds, then the
# estimates and the errors, with the endogenous term last.
arguments <- commandArgs(TRUE)
columns <- strsplit(arguments[2], ",")[[1]]
numbers <- readBin(arguments[1], "double", file.size(arguments[1]) / 8)
data <- setNames(as.data.frame(matrix(numbers, ncol = length(columns))), columns)
for (name in tail(columns, 2)) data[[name]] <- as.integer(data[[name]])
errors <- if (nzchar(arguments[4])) as.formula(paste("~", arguments[4])) else "iid"
fixest::setFixest_nthreads(0)
seconds <- c()
# A first fit takes seconds to load code and to claim memory, so it is never the only one.
while (length(seconds) < 2 || (length(seconds) < 4 && sum(seconds) < 8)) {
  start <- Sys.time()
  fit <- fixest::feols(as.formula(arguments[3]), data, vcov = errors, notes = FALSE)
  table <- fixest::coeftable(fit)
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
table <- table[order(startsWith(rownames(table), "fit_")), ]
cat(sprintf("%.17g", c(min(seconds), table[, 1], table[, 2])))
