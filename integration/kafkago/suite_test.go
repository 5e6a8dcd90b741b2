package kafkago_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/integration/kafkago"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

func TestMain(m *testing.M) { brokertest.Main(m, adapter) }

func TestSuite(t *testing.T) {
	b := kafkatest.Start(t)
	brokertest.Suite[kafka.Message]{Broker: b, Adapter: adapter, Addr: b.Addr, AckWait: session, Ordered: true}.Run(t)
}

const session = 6 * time.Second // also the time that a rebalance may take

var must, errOf = storetest.Must, storetest.ErrOf

var adapter = brokertest.Adapter[kafka.Message]{Consume: consume, Body: func(m kafka.Message) string { return string(m.Value) }}

func groupOf(addr, topic, name string) kafka.ConsumerGroupConfig {
	return kafka.ConsumerGroupConfig{
		ID: topic + name, Brokers: strings.Split(addr, ","), Topics: []string{topic},
		SessionTimeout: session, RebalanceTimeout: session, HeartbeatInterval: 300 * time.Millisecond, JoinGroupBackoff: 300 * time.Millisecond,
	}
}

func consume(ctx context.Context, job brokertest.Job[kafka.Message]) (err error) {
	group := groupOf(job.Addr, job.Topic, job.Name)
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
