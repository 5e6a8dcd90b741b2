package dedupsarama

import (
	"maps"

	"github.com/IBM/sarama"
)

// sarama fetches and commits by a topic's name. If a topic is deleted and created again, it goes on from
// its old offsets, and skips the first messages of the new topic. Only the topic's id tells the two apart.

// A topic is what a broker says of a name.
type topic struct {
	id         sarama.Uuid // zero before Kafka 2.8
	partitions int
}

// topics has each topic by its name.
type topics map[string]topic

// has reports whether there is a topic of this name, and it is no successor of the earlier one.
func (t topics) has(name string, earlier topic) bool {
	current, exists := t[name]
	return exists && current.id == earlier.id
}

// describe asks which of the group's topics exist, and why the others cannot be read.
// It asks the coordinator, since that is the broker which takes the commits.
func (m *member) describe(mayCreate bool) (found topics, missing map[string]error, err error) {
	request := sarama.NewMetadataRequest(m.client.Config().Version, m.group.Topics)
	request.AllowAutoTopicCreation = mayCreate
	response, err := askCoordinator(m, (*sarama.Broker).GetMetadata, request)
	if err != nil {
		return nil, nil, err
	}
	found, missing = topics{}, map[string]error{}
	for _, t := range response.Topics {
		if t.Err == sarama.ErrNoError {
			found[t.Name] = topic{id: t.Uuid, partitions: len(t.Partitions)}
		} else {
			missing[t.Name] = t.Err
		}
	}
	m.noteTopics(found)
	return found, missing, nil
}

func askCoordinator[Request, Response any](m *member, send func(*sarama.Broker, Request) (Response, error), request Request) (Response, error) {
	var response Response
	coordinator, err := m.client.Coordinator(m.group.ID)
	if err == nil {
		response, err = send(coordinator, request)
	}
	if coordinator != nil && err != nil {
		// The next request needs another connection, and perhaps another broker.
		_ = coordinator.Close()
		_ = m.client.RefreshCoordinator(m.group.ID)
	}
	return response, err
}

func (m *member) noteTopics(found topics) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.original == nil {
		m.original = maps.Clone(found)
	}
	maps.DeleteFunc(m.original, func(name string, earlier topic) bool { return !found.has(name, earlier) })
}

// originalPartitions returns how many partitions a topic had when the consumer began, or 0 if it was made later.
func (m *member) originalPartitions(name string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.original[name].partitions
}
