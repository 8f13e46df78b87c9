// A service on Go's Watermill, for headrace to exchange messages with and to be measured against.
//
//	watermill ROLE URL TOPIC [flags]
//
// Roles that send read JSON values from standard input. Roles that receive print one a line.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"io"
	"log"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
)

var (
	group       = flag.String("group", "go", "the consumer group")
	output      = flag.String("to", "", "where outputs go")
	subscribers = flag.Int("subscribers", 1, "consume: how many members of the group to run")
	batch       = flag.Int("batch", 100, "Postgres: how many rows to read at a time")
	count       = flag.Int("count", 0, "fill: how many messages to store")

	ctx    = context.Background()
	logger = watermill.NewStdLogger(false, false)
)

var roles = map[string]func(bus backend, topic string){
	"publish":        publish,
	"print":          printMessages,
	"relay":          relay,
	"publish-events": publishEvents,
	"print-events":   printEvents,
	"publish-proto":  publishProto,
	"print-proto":    printProto,
	"ask":            ask,
	"answer":         answer,
	"fill":           fill,
	"consume":        consume,
}

func main() {
	if len(os.Args) < 4 || roles[os.Args[1]] == nil {
		log.Fatal("usage: watermill ROLE URL TOPIC [flags]; main.go lists the roles")
	}
	check(flag.CommandLine.Parse(os.Args[4:]))
	go exitWithParent()
	roles[os.Args[1]](open(os.Args[2]), os.Args[3])
}

func exitWithParent() {
	for parent := os.Getppid(); os.Getppid() == parent; {
		time.Sleep(time.Second)
	}
	os.Exit(1)
}

func runRouter(addHandlers func(*message.Router)) {
	router := must(message.NewRouter(message.RouterConfig{}, logger))
	addHandlers(router)
	check(router.Run(ctx))
}

func forEachInput[T any](use func(T)) {
	for decoder := json.NewDecoder(os.Stdin); ; {
		var value T
		err := decoder.Decode(&value)
		if err == io.EOF {
			return
		}
		check(err)
		use(value)
	}
}

func show(value any) error {
	return json.NewEncoder(os.Stdout).Encode(value)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
