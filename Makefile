GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
MODULES := . bench examples/frameworks
SEED ?= 1
BENCH ?= .
RUN_BENCH = go -C bench test -timeout 30m -benchtime 1x -bench '$(BENCH)'

.PHONY: test faults kills bench lint

# Runs every test. A missing server is a failure, not a skip.
test:
	RAPID_SEED=$(SEED) scripts/with-servers go test -race -count=1 -timeout 15m ./...
	go -C examples/frameworks test -count=1 ./...

# The long run of the fault suite. ON=etcd picks one deployment.
faults:
	scripts/with-servers go test -v -count=1 -timeout 2h ./internal/faults -run TestUnderFaults -parallel 3 -long -on '$(ON)' -seed $(SEED)

# The brokers' tests with more kills.
kills:
	scripts/with-servers go test -v -count=1 -timeout 30m ./mq/dedupnats ./mq/deduprabbit ./mq/dedupkafka -kills 20

# The Guard beside its peers, on local servers. BENCH=Redis picks some. A lone caller's
# figures swing with where the scheduler puts it, so it shares one core with the server.
bench: export DEDUP_TEST_SERVERS = local
bench:
	scripts/with-servers taskset -c 0 $(RUN_BENCH) -skip 'Memory|LiveKeys|Waiters' -callers 1
	scripts/with-servers $(RUN_BENCH) -callers 64,256

lint: $(GOLANGCI_LINT)
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt would change: $$unformatted"; exit 1; }
	for module in $(MODULES); do \
		(cd $$module && go mod tidy -diff && go vet ./... && $(abspath $(GOLANGCI_LINT)) run ./...) || exit 1; \
	done

$(GOLANGCI_LINT):
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
