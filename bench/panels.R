# Usage: Rscript panels.R DATA.csv FORMULA WEIGHTS SPLIT, where the last two may be empty
# Prints the seconds of a fit with errors clustered by worker, then its estimates and errors.
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[1])
column <- function(name) if (nzchar(name)) as.formula(paste("~", name))
fixest::setFixest_nthreads(0)
fit <- function(rows) {
  fixest::feols(
    as.formula(arguments[2]), rows,
    cluster = ~worker, weights = column(arguments[3]), split = column(arguments[4]), notes = FALSE
  )
}
seconds <- c()
# A first fit takes seconds to load code and to claim memory, so it is never the only one.
while (length(seconds) < 2 || (length(seconds) < 4 && sum(seconds) < 8)) {
  start <- Sys.time()
  result <- fit(data)
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
first <- if (nzchar(arguments[4])) result[[1]] else result
cat(sprintf("%.17g", c(min(seconds), coef(first), fixest::se(first))))
