package dedupsarama_test

import (
	"context"
	"errors"
	"log/slog"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"go.uber.org/goleak"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq/dedupsarama"
)

func TestMain(m *testing.M) {
	// sarama's metrics have one goroutine for the whole process.
	brokertest.Main(m, adapter, goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
}

const (
	session        = 6 * time.Second // also the time that a rebalance may take
	commitInterval = 100 * time.Millisecond
)

type message = *sarama.ConsumerMessage

var (
	must, errOf      = storetest.Must, storetest.ErrOf
	start, startFake = kafkatest.Start, kafkatest.StartFake

	errStuck = errors.New("stuck")
)

func bodyOf(m message) string { return string(m.Value) }

// groupOf has sarama's defaults, but for a start at the oldest message and shorter waits.
func groupOf(addr, topic, name string) dedupsarama.Group {
	config := sarama.NewConfig()
	config.Metadata.Full = false // the suite has many topics on one broker
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = commitInterval
	config.Consumer.MaxWaitTime = 100 * time.Millisecond
	config.Consumer.Group.Session.Timeout, config.Consumer.Group.Rebalance.Timeout = session, session
	config.Consumer.Group.Heartbeat.Interval = 300 * time.Millisecond
	return dedupsarama.Group{Brokers: strings.Split(addr, ","), Topics: []string{topic}, ID: topic + name, Sarama: config}
}

var adapter = brokertest.Adapter[message]{Consume: consume, Body: bodyOf}

func consume(ctx context.Context, job brokertest.Job[message]) error {
	group := groupOf(job.Addr, job.Topic, job.Name)
	if job.DeadLetters {
		client, err := sarama.NewClient(group.Brokers, group.Sarama)
		if err != nil {
			return err
		}
		defer client.Close()
		job.Config.DeadLetter = dedupsarama.DeadLetterTo(client, job.Topic+"_dead")
	}
	if job.HandleBatch != nil {
		return dedupsarama.ConsumeBatch(ctx, job.Deduper, job.HandleBatch, job.Config, group)
	}
	return dedupsarama.Consume(ctx, job.Deduper, job.Handle, job.Config, group)
}

func TestSuite(t *testing.T) {
	b := start(t)
	brokertest.Suite[message]{Broker: b, Adapter: adapter, Addr: b.Addr, AckWait: session, Ordered: true}.Run(t)
}

// A topic has dedupsarama as its consumer. Its messages have their values as ids.
type topic struct {
	*kafkatest.Topic
	group  dedupsarama.Group
	config dedupsarama.Config
}

func newTopic(t *testing.T, b kafkatest.Broker, partitions int32) *topic {
	l := &topic{Topic: kafkatest.NewTopic(t, b, partitions)}
	l.group = groupOf(b.Addr, l.ID, "c")
	l.config = dedupsarama.Config{
		Name: "c", ID: bodyOf, MaxAttempts: 1 << 20, MaxBackoff: 50 * time.Millisecond, Logger: slog.New(slog.NewTextHandler(&l.Logged, nil)),
	}
	return l
}

// consume counts each message for which before, if there is one, returns nil.
func (l *topic) consume(before func(message) error) (stop func()) {
	config, group := l.config, l.group
	return brokertest.Background(l.T, func(ctx context.Context) error {
		return dedupsarama.Consume(ctx, l.Deduper, func(ctx context.Context, m message) error {
			if before != nil {
				if err := before(m); err != nil {
					return err
				}
			}
			return l.Ran.Add(ctx, bodyOf(m))
		}, config, group)
	})
}

// refuse is for messages that must not reach the handler.
func (l *topic) refuse(bodies ...string) func(message) error {
	return func(m message) error {
		if slices.Contains(bodies, bodyOf(m)) {
			l.Errorf("the handler got %q", m.Value)
		}
		return nil
	}
}

func TestWithNoConfigurationTheGroupHasTheConsumersNameAndStartsAtTheOldest(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.Produce(0, "a")
	l.config.Name, l.group.ID, l.group.Sarama = l.group.ID, "", nil
	l.consume(nil)
	l.Ran.Await(t, "a")
	l.AwaitCommit(0, 1)
}

func TestTheUsersConfigurationIsLeftAlone(t *testing.T) {
	l := newTopic(t, start(t), 1)
	stop := l.consume(nil)
	l.AwaitCommit(0, 0)
	stop()
	if got := l.group.Sarama.Consumer; got.IsolationLevel != sarama.ReadUncommitted || !got.Offsets.AutoCommit.Enable {
		t.Errorf("the configuration has become %+v", got)
	}
}

func TestWrongSetUp(t *testing.T) {
	t.Parallel()
	g, dead := storetest.Open(t, "memory://"), []string{testserver.DeadAddr(t)}
	tooOld := sarama.NewConfig()
	tooOld.Version = sarama.V0_10_2_0
	for _, test := range []struct {
		cause string
		group dedupsarama.Group
	}{
		{"needs Brokers", dedupsarama.Group{Topics: []string{"t"}}},
		{"and Topics", dedupsarama.Group{Brokers: dead}},
		{"each topic a name", dedupsarama.Group{Brokers: dead, Topics: []string{""}}},
		{"ReadCommitted requires Version", dedupsarama.Group{Brokers: dead, Topics: []string{"t"}, Sarama: tooOld}},
		{"connection refused", dedupsarama.Group{Brokers: dead, Topics: []string{"t"}}},
		{"connection refused", groupOf(dead[0], "t", "without full metadata")},
	} {
		err := dedupsarama.Consume(t.Context(), g, func(context.Context, message) error { return nil }, dedupsarama.Config{Name: "c"}, test.group)
		if err == nil || !strings.Contains(err.Error(), test.cause) || errors.Is(err, dedup.ErrInvalid) == (test.cause == "connection refused") {
			t.Errorf("Consume = %v, want %q", err, test.cause)
		}
	}
}

func TestAUserDoesNotCompileFranzGo(t *testing.T) {
	t.Parallel()
	out, err := exec.Command("go", "list", "-deps", "github.com/dedup/dedup/mq/dedupsarama").Output()
	must(t, err)
	if packages := string(out); !strings.Contains(packages, "IBM/sarama") || strings.Contains(packages, "franz-go") {
		t.Errorf("it depends on\n%s", packages)
	}
}
