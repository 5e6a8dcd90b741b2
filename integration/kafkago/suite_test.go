package kafkago_test

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/integration/kafkago"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

const (
	session = 6 * time.Second // also the time that a rebalance may take; Kafka allows no less by default

	// After each kill the group waits out a session, so on kfake the processes that get killed have a short one.
	shortSession = 2 * time.Second
)

var isOnKfake = os.Getenv("DEDUP_TEST_KAFKA_BROKERS") == ""

var must, errOf = storetest.Must, storetest.ErrOf

func TestMain(m *testing.M) {
	ofProcesses := adapterWith(session)
	if isOnKfake {
		ofProcesses = adapterWith(shortSession)
	}
	brokertest.Main(m, ofProcesses)
}

func TestSuite(t *testing.T) {
	var b kafkatest.Broker
	if isOnKfake {
		b, _ = kafkatest.StartFake(t, kfake.GroupMinSessionTimeout(shortSession))
	} else {
		b = kafkatest.Start(t)
	}
	brokertest.Suite[kafka.Message]{Broker: b, Adapter: adapterWith(session), Addr: b.Addr, AckWait: session, Ordered: true}.Run(t)
}

func adapterWith(session time.Duration) brokertest.Adapter[kafka.Message] {
	return brokertest.Adapter[kafka.Message]{
		Consume: func(ctx context.Context, job brokertest.Job[kafka.Message]) error {
			return consume(ctx, job, groupOf(job.Addr, job.Topic, job.Name, session))
		},
		Body: func(m kafka.Message) string { return string(m.Value) },
	}
}

func groupOf(addr, topic, name string, session time.Duration) kafka.ConsumerGroupConfig {
	return kafka.ConsumerGroupConfig{
		ID: topic + name, Brokers: strings.Split(addr, ","), Topics: []string{topic},
		SessionTimeout: session, RebalanceTimeout: session, HeartbeatInterval: 300 * time.Millisecond, JoinGroupBackoff: 300 * time.Millisecond,
	}
}

func consume(ctx context.Context, job brokertest.Job[kafka.Message], group kafka.ConsumerGroupConfig) (err error) {
	if job.DeadLetters {
		transport := &kafka.Transport{}
		defer transport.CloseIdleConnections()
		writer := &kafka.Writer{Addr: kafka.TCP(group.Brokers...), Topic: job.Topic + "_dead", RequiredAcks: kafka.RequireAll, BatchSize: 1, Transport: transport}
		defer writer.Close()
		job.Config.DeadLetter = kafkago.DeadLetterTo(writer)
	}
	var consumer *mq.Consumer[kafka.Message]
	if job.HandleBatch != nil {
		consumer, err = mq.NewBatch(job.Deduper, job.HandleBatch, job.Config)
	} else {
		consumer, err = mq.New(job.Deduper, job.Handle, job.Config)
	}
	if err != nil {
		return err
	}
	return kafkago.Consume(ctx, consumer, group)
}
