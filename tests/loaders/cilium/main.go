// Loads an object with cilium/ebpf, and runs a program on packets. See ../README.md.
package main

import (
	"bufio"
	"encoding/hex"
	"fmt"
	"log"
	"os"
	"strconv"

	"github.com/cilium/ebpf"
)

func check(err error) {
	if err != nil {
		log.Fatalf("%+v", err)
	}
}

func main() {
	spec, err := ebpf.LoadCollectionSpec(os.Args[1])
	check(err)
	if len(os.Args) > 3 {
		value, err := strconv.ParseUint(os.Args[4], 10, 16)
		check(err)
		check(spec.Variables[os.Args[3]].Set(uint16(value)))
	}
	options := ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: "/sys/fs/bpf"}}
	collection, err := ebpf.NewCollectionWithOptions(spec, options)
	check(err)
	defer collection.Close()

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		packet, err := hex.DecodeString(lines.Text())
		check(err)
		verdict, out, err := collection.Programs[os.Args[2]].Test(packet)
		check(err)
		fmt.Printf("%d %x\n", verdict, out)
	}
}
