GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
APIDIFF := bin/apidiff-$(APIDIFF_VERSION)/apidiff
RELEASED := b6e54fb
# The adapters are modules of their own. Those for HTTP frameworks share one workspace, and the others that of the integration tests.
FRAMEWORK_ADAPTERS := middleware/dedupgin middleware/dedupecho middleware/dedupecho4 middleware/dedupfiber
CLIENT_ADAPTERS := middleware/dedupconnect mq/dedupsarama mq/dedupwatermill
ADAPTERS := $(FRAMEWORK_ADAPTERS) $(CLIENT_ADAPTERS)
MODULES := . integration bench $(CLIENT_ADAPTERS)
FRAMEWORK_MODULES := ./integration/frameworks $(FRAMEWORK_ADAPTERS:%=./%)
WITH_FRAMEWORKS := GOWORK='$(CURDIR)/integration/frameworks/test.work'
DEPTH = $(if $(ALL),-race,-short)
SEED ?= 1
BENCH ?= .
FUZZTIME ?= 20s
INSTALL_TOOL = GOFLAGS= GOBIN=$(abspath $(@D)) go install -gcflags=all=-dwarf=false -ldflags='-s -w'
RATIOS := $(CURDIR)/bin/ratios.jsonl
RUN_BENCH = go -C bench test -timeout 1h -benchtime 1x -bench '$(BENCH)' -ratios '$(RATIOS)'

.PHONY: test without-race frameworks try-adapters servers compat faults overload sim sim-bugs kills bench fuzz lint api

# Tests every package, and each store and broker on one real server. A missing server is a failure, not a skip.
# ALL=1 adds the race detector and the slow tests: clusters, faults, kills, load and the browser. CI runs that.
#
# The workspace lets one go test share the cores among the packages of several modules. More packages at once would starve the servers.
# The tests themselves run outside the workspace, since some of them call the go command.
# Without GORACE, each package would sleep for a second after its tests.
test:
	RAPID_SEED=$(SEED) scripts/with-servers env GOWORK='$(CURDIR)/integration/test.work' \
		go test -exec 'env GOWORK=off GORACE=atexit_sleep_ms=0' $(DEPTH) -vet=off -count=1 -timeout 15m ./integration/... ./... $(CLIENT_ADAPTERS:%=./%/...)
	$(MAKE) frameworks $(if $(ALL),without-race)

# The tests that the race detector would distort, or make too slow. Their files have the build constraint !race.
without-race:
	go test -race=false -vet=off -count=1 ./internal/dispatch
	go -C integration test -race=false -vet=off -count=1 ./redis -run TestConformanceOnMiniredis

# The adapters for Gin, Echo and Fiber, which need no servers.
frameworks:
	$(WITH_FRAMEWORKS) go test $(DEPTH) -vet=off -count=1 $(FRAMEWORK_MODULES:%=%/...)

# Gets each adapter from outside the checkout. Run it after a change to one, or to its go.mod.
# It needs the whole git history, and compiles each framework and client again, so it is no part of test.
try-adapters:
	scripts/try-adapters $(ADAPTERS)

servers:
	scripts/with-servers true

# The stores and brokers on newer and older servers. LINEUP=sid picks some; docs/internals/testing.md lists them.
compat:
	scripts/compat $(LINEUP)

# The long run of the fault suite. ON=etcd picks one deployment.
faults:
	scripts/with-servers go -C integration test -v -count=1 -timeout 2h ./faults -run TestUnderFaults -parallel 3 -long -on '$(ON)' -seed $(SEED)

# The full loads of the overload tests, on local servers, since their figures depend on speed.
overload: export DEDUP_TEST_SERVERS = local
overload:
	scripts/with-servers go -C integration test -v -count=1 -timeout 1h ./overload -long

# Ten million calls in the simulation, and 5,000 seeds of tasks, from the seed SEED on. docs/internals/testing.md explains it.
sim:
	go test -v -count=1 -timeout 1h ./internal/sim -run TestPromisesHold -calls 10000000 -keepgoing -seed $(SEED)
	go test -v -count=1 -timeout 1h ./internal/sim -run TestTaskPromisesHold -seeds 5000 -keepgoing -seed $(SEED)

# Shows that the simulation catches each of its planted bugs.
sim-bugs:
	go test -v -count=1 -timeout 30m ./internal/sim -run TestBugsAreCaught -bugs -seed $(SEED)

# Each kind of consumer on each broker, the payments example, Redis itself, users of SQLite and a change of the store, with more kills.
# The second command is for RabbitMQ 4, and needs Docker.
kills:
	scripts/with-servers go -C integration test -v -count=1 -timeout 1h -p 1 -parallel 4 ./nats ./rabbitmq ./kafka ./sarama ./kafkago ./streams \
		-run 'TestSuite/(kill|outage|backlog)|TestOnOneServer/suite/(kill|outage|backlog)' -kills 20 -everyway -backlog 100000
	DEDUP_TEST_SERVERS=containers DEDUP_TEST_DEBIAN=trixie DEDUP_TEST_REDIS_SERVER=valkey-server scripts/with-servers \
		go -C integration test -v -count=1 -timeout 30m -parallel 4 ./rabbitmq -run TestOnOneServer/suite/killer -everyway
	scripts/with-servers go -C integration test -v -count=1 -timeout 30m ./examples -run PaymentsSurviveKills -kills 200
	scripts/with-servers go -C integration test -v -count=1 -timeout 30m ./processes -run RedisIsKilled -kills 20
	scripts/with-servers go -C integration test -v -count=1 -timeout 30m ./watermill -run TestKills -kills 20
	go -C integration test -v -count=1 -timeout 30m ./sqlite -run ThroughKills -kills 50
	scripts/with-servers go -C integration test -v -count=1 -timeout 30m ./move -retention 1m

# The Guard beside its peers, on local servers. BENCH=Redis picks some. A lone caller's
# figures swing with where the scheduler puts it, so it shares one core with the server.
bench: export DEDUP_TEST_SERVERS = local
bench:
	mkdir -p bin && : >'$(RATIOS)'
	scripts/with-servers taskset -c 0 $(RUN_BENCH) -skip 'Away|Memory|LiveKeys|Waiters|HotKey|Stream|List' -callers 1
	scripts/with-servers $(RUN_BENCH) -callers 8,64,256
	go -C bench run ./chart '$(RATIOS)' ../docs/internals/bench.svg

fuzz:
	git grep -E '^func Fuzz' | sed -E 's/:func (\w+).*/ \1/' | while read file name; do \
		go -C "$$(dirname $$file)" test -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME) || exit 1; \
	done

lint: $(GOLANGCI_LINT)
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt would change: $$unformatted"; exit 1; }
	for module in $(MODULES); do \
		(cd $$module && go mod tidy -diff && go vet ./... && $(abspath $(GOLANGCI_LINT)) run ./...) || exit 1; \
	done
	for module in $(FRAMEWORK_MODULES); do go -C $$module mod tidy -diff || exit 1; done
	$(WITH_FRAMEWORKS) go vet $(FRAMEWORK_MODULES:%=%/...)
	$(WITH_FRAMEWORKS) $(GOLANGCI_LINT) run $(FRAMEWORK_MODULES:%=%/...)

# Needs the git history back to the release.
api: $(APIDIFF)
	scripts/check-api $(APIDIFF) $(RELEASED) $(ADAPTERS)

$(APIDIFF):
	$(INSTALL_TOOL) golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

$(GOLANGCI_LINT):
	$(INSTALL_TOOL) github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
