# Usage: Rscript subsets.R PEER DATA.csv MAX_SIZE GROUP_ROWS
# Prints the median seconds, then the answer: the RSS of each size, or of the best model by BIC.
arguments <- commandArgs(TRUE)
peer <- arguments[1]
data <- as.matrix(read.csv(arguments[2], header = FALSE))
most <- as.integer(arguments[3])
group_rows <- as.integer(arguments[4])
groups <- lapply(split(seq_len(nrow(data)), (seq_len(nrow(data)) - 1) %/% group_rows), function(rows) {
  list(x = data[rows, -ncol(data)], y = data[rows, ncol(data)])
})
search <- switch(peer,
  leaps = function(x, y) {
    leaps::regsubsets(x, y, nvmax = most, really.big = TRUE)$ress[-1, 1]
  },
  lmSubsets = function(x, y) deviance(lmSubsets::lmSubsets(x, y, nmax = most + 1)),
  lmSelect = function(x, y) deviance(lmSubsets::lmSelect(x, y, penalty = "BIC"))
)
invisible(loadNamespace(if (peer == "leaps") peer else "lmSubsets"))
seconds <- c()
while (length(seconds) < 9 && sum(seconds) < 3) {
  start <- Sys.time()
  answers <- lapply(groups, function(group) search(group$x, group$y))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
cat(sprintf("%.17g", c(median(seconds), answers[[1]])))
