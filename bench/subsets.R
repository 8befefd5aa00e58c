# Usage: Rscript subsets.R PEER DATA.csv MAX_SIZE GROUP_ROWS
# Prints the median seconds, then the answer: the RSS of each size, or the size that BIC picks.
arguments <- commandArgs(TRUE)
peer <- arguments[1]
data <- as.matrix(read.csv(arguments[2], header = FALSE))
most <- as.integer(arguments[3])
group_rows <- as.integer(arguments[4])
groups <- lapply(split(seq_len(nrow(data)), (seq_len(nrow(data)) - 1) %/% group_rows), function(rows) {
  list(x = data[rows, -ncol(data)], y = data[rows, ncol(data)])
})
search <- switch(peer,
  leaps = function(x, y) summary(leaps::regsubsets(x, y, nvmax = most, really.big = TRUE))$rss,
  "leaps, RSS only" = function(x, y) leaps::regsubsets(x, y, nvmax = most)$ress[-1, 1],
  lmSubsets = function(x, y) {
    lmSubsets::lmSubsets_fit(cbind(1, x), y, include = 1, nmax = most + 1)$submodel$RSS[1 + 1:most]
  },
  lmSelect = function(x, y) {
    lmSubsets::lmSelect_fit(cbind(1, x), y, include = 1, penalty = "BIC")$submodel$SIZE - 1
  }
)
invisible(loadNamespace(if (startsWith(peer, "leaps")) "leaps" else "lmSubsets"))
seconds <- c()
while (length(seconds) < 9 && sum(seconds) < 3) {
  start <- Sys.time()
  answers <- lapply(groups, function(group) search(group$x, group$y))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
cat(sprintf("%.17g", c(median(seconds), answers[[1]])))
