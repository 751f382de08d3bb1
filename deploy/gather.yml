# `dtnd gather` runs this. It writes each host's results to the directory `dtnd_records`.
- name: Gather the records
  hosts: nodes
  become: true
  gather_facts: false
  tasks:
    - name: Read the record and the shaper's report
      ansible.builtin.command: >-
        /opt/dtnd/venv/bin/python -P -m dtnd.testbed.deploy.harvest
        {{ '/run/dtnd-shaper/report.json' if dtnd_shaped | bool else '/nonexistent' }}
        {{ '/var/lib/dtnd' if dtnd_daemon | bool else '' }}
      register: dtnd_results
      changed_when: false

    - name: Save the results on the control machine
      ansible.builtin.copy:
        content: "{{ dtnd_results.stdout | string }}"
        dest: "{{ dtnd_records }}/{{ inventory_hostname }}.json"
        mode: "0600"
      delegate_to: localhost
      become: false
