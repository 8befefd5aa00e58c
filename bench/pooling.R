# Usage: Rscript pooling.R DATA.csv
# Prints the seconds of one fit, then its restricted log-likelihood and the population's mean.
data <- read.csv(commandArgs(TRUE)[1])
terms <- paste(setdiff(names(data), c("key", "y")), collapse = " + ")
model <- as.formula(sprintf("y ~ %s + (%s | key)", terms, terms))
invisible(loadNamespace("lme4"))
start <- Sys.time()
fit <- lme4::lmer(model, data, control = lme4::lmerControl(calc.derivs = FALSE))
estimates <- coef(fit)
seconds <- as.numeric(Sys.time() - start, units = "secs")
cat(sprintf("%.17g", c(seconds, logLik(fit), lme4::fixef(fit))))
